"""The maths that every back end shares."""
