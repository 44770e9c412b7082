site_name: powertrain
site_description: Train PyTorch models through one Runner, on any engine, with the same result
strict: true
use_directory_urls: false  # so that site/index.html opens without a server

theme:
  name: readthedocs
  highlightjs: false  # it would come from the network; Pygments colours the code
  navigation_depth: 3
extra_css: [style.css]

validation:
  omitted_files: warn
  absolute_links: warn
  unrecognized_links: warn
  anchors: warn

markdown_extensions:
  - pymdownx.highlight: {noclasses: true}
  - pymdownx.superfences
  - toc:
      # GitHub's anchors, so that a link works there and here.
      slugify: !!python/object/apply:pymdownx.slugs.slugify {kwds: {case: lower}}

plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          options:
            heading_level: 3
            members: false
            filters: ["!^_"]
            members_order: source
            merge_init_into_class: true
            separate_signature: true
            show_signature_annotations: true
            line_length: 100
            show_if_no_docstring: true
            show_root_heading: true
            show_root_full_path: false
            show_bases: false
            show_source: false

nav:
  - Getting started: index.md
  - Training:
      - The runner: runner.md
      - Choosing an engine: engines.md
      - Backends: backends.md
      - Hardware and versions: hardware.md
      - The same result, and its limits: same-result.md
      - Checkpoints and their format: checkpoints.md
      - Clusters and long runs: long-runs.md
      - Large models: large-models.md
      - Comparing: comparing.md
      - Fine-tuning and export: fine-tuning.md
      - Coming from Catalyst or Lightning: catalyst.md
  - Callbacks and loggers:
      - Callbacks: callbacks.md
      - Loggers: loggers.md
      - Metrics: metrics.md
  - Reference:
      - Command line: command-line.md
      - Config files: config.md
      - API reference: api.md
      - Performance: performance.md
      - Measurements: measurements.md
  - The project:
      - Writing an engine: writing-an-engine.md
      - Architecture and development: development.md
