"""The launchers of the CUDA C++ kernels in csrc/, and the one importer of the extension that holds them."""
