"""The input schema and its reader."""
