"""Each stage's revision. Raise it when a mend changes what the stage makes of the same inputs.

Output of an earlier revision is then not up to date. A stamp that names none is of revision 1.
"""

REVISIONS = {
    "prepare": 2,
    "validate": 2,
    "train_tokenizers": 1,
    "tokenize": 1,
    "train": 2,
    "export": 2,
    "decode": 2,
    "score": 2,
    "pack": 2,
}
