"""File containers that any model format may use: directories, archives, HDF5 and JSON documents."""
