"""`unpad=True`: a stack of layers runs on the real tokens alone."""
