# FSDD and AN4 in one recogniser. FSDD writes `zero`, and AN4 `ZERO`.
base: default.yaml
data:
  corpora:
    fsdd: {share: 0.5}    # from --corpus, else db.sh, else a download
    an4: {recipe: an4}    # from `path`, else db.sh, else a download
  normalizer: lower
model: {max_length: 512}
