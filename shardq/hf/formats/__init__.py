"""Stored weight formats, one file each, read and written a range of rows at a time."""
