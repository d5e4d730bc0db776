"""The models and layers as they are written without fastrec. Each shares or copies a fastrec module's weights."""
