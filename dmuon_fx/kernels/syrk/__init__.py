"""The SYRK and the other products of the orthogonalization, in Triton and for SM90."""
