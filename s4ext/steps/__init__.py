"""The steps that families share."""
