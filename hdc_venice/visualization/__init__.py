"""Drawing masks on images."""
