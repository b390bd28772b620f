"""Fuzz targets for every parser that capq has of its own. CI runs a few fixed examples of each. For more:

./check tests/fuzz --hypothesis-profile long --timeout 0
"""
