"""The mathematics of one in-memory block of rows."""
