"""The SYRK and the block factor in CuTe DSL, for SM90.

`kernels`, `scheduler` and `cubins` run in the training process, which never imports the DSL. The other modules are
compiled in a process of their own. They import nothing from outside this folder, so that it starts without torch.
"""
