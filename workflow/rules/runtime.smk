# Images, and the packages that a vendor's Python lacks.
