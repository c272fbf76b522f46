"""What steps record, and its way into MLflow. Imports no torch."""
