"""Reading what users bring as a `Corpus`.

`detect` is the way in. It has `sources` find the manifests, and collects their rows in `sets`.
`formats` lists the formats, each of which has one file here. Most turn each row into an `Entry`,
with the help of `fields`, and `entries` makes Kaldi tables of these. Last, `moved_audio` looks for
clips that are not at their paths.
"""
