"""Image-text models behind one interface, `Backend`: loading, freezing and export."""
