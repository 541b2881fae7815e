"""What the recipes that read images share."""
