"""What a step minimises, as functions of one value for each target token."""
