"""metrics.json and the HTML page. Imports no torch."""
