"""Builds against torch's real headers, less the declarations that the source cannot reach.

Each source is preprocessed with torch's flags. text.py finds the part that is torch's, statements.py splits
it into declarations, and reach.py picks those that can go. A declaration whose form is not understood stays,
and so does all of the user's code, the standard library and CUDA's headers.

Nothing is prepared or cached for this, so a first build gains as much as any other. errors.py tells which
errors stand. Any other takes the time of both attempts, since the whole headers have to confirm it.
"""
