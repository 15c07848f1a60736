"""Judges one file each time it is saved.

The files to follow are those that the last save read or looked for, so a new helper is known only once the
save that uses it has been judged.

Between saves torch stays imported, the judge keeps the reference's outputs, and the next worker waits with
its CUDA context made. Both keep their GPU memory, but the GPU's lock is held only while a save is judged.
"""
