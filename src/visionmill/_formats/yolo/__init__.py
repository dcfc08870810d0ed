"""YOLO: a text file of normalised rows per picture, and a data.yaml."""
