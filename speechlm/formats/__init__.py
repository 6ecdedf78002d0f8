"""What users bring: audio files, Kaldi directories and manifests.

`prepare` has one of the `readers` make a `corpus` of a source, and writes that as a `datadir`,
after `splitting` it if asked. `spool` and `disk_table` keep a large corpus out of memory.
"""
