"""The data sets, one file each, which find their files and read them with the readers in `formats`.

To add a data set, write its loader here and name it in `catalog.DATASETS`.
"""
