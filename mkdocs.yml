site_name: caption-jax
site_description: Attention-based image captioning in JAX and Flax
site_dir: dist/site
theme: readthedocs
watch: [caption_jax]

nav:
  - Overview: index.md
  - User guide:
      - commands.md
      - data.md
      - streaming.md
      - models.md
      - training.md
      - fine-tuning.md
      - decoding.md
      - comparing.md
      - novel-objects.md
      - search.md
      - scaling.md
  - Library:
      - api.md
      - extending.md
      - architecture.md
  - API reference:
      - Contents: reference/index.md
      - reference/functions.md
      - reference/results.md
      - reference/models.md
      - reference/training.md
      - reference/decoding.md
      - reference/ops.md
      - reference/interfaces.md
  - Measurements:
      - results.md
      - performance.md

# Do not combine --strict with --quiet, which discards warnings before strict mode counts them.
validation:
  omitted_files: warn
  absolute_links: warn
  anchors: warn
  links:
    # MkDocs cannot resolve a link that leaves docs/. tests/documentation/test_docs.py checks every link target.
    not_found: info

plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          paths: [.]
          options:
            docstring_style: google
            filters: ["!^_", "^__call__$"]
            members_order: source
            merge_init_into_class: true
            separate_signature: true
            show_root_heading: true
            show_signature_annotations: true
            show_source: false
