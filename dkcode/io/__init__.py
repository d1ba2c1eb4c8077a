"""Files and arrays as sources of rows, and safe stores. Nothing of scheduling."""
