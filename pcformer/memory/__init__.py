"""A memory of errors above a frozen model, which improves its predictions as it reads.

`entries.py` says what is kept, `evidence.py` what is recalled, `correction.py` how that changes a prediction, and
`trust.py` bounds the harm that it can do. `store.py` holds the entries, and `file.py` saves them.
`document.py` is the memory of a language model, and `translation.py` that of a translator.
"""
