site_name: Thinwire
site_dir: build/site
use_directory_urls: false # The site then opens from a folder, with no server.
hooks: [docs/hooks.py]
watch: [README.md, CHANGELOG.md, python/thinwire]

theme:
  name: material
  font: false
  features: [content.code.copy, navigation.footer, navigation.sections, search.highlight]

markdown_extensions:
  - pymdownx.highlight
  - pymdownx.superfences
  - toc: { permalink: true, toc_depth: 3 }

plugins:
  - search
  - offline
  - mkdocstrings:
      handlers:
        python:
          paths: [python]
          options:
            docstring_options: { warn_missing_types: false, warn_unknown_params: false }
            extensions: [docs/docstrings.py]
            heading_level: 2
            inherited_members: true
            merge_init_into_class: true
            separate_signature: true
            show_bases: false
            show_root_heading: true
            show_source: false

validation:
  anchors: warn
  omitted_files: warn
  unrecognized_links: warn

nav:
  - Home: README.md
  - Start: [docs/tutorial.md, docs/choosing.md]
  - Train:
      - docs/pytorch.md
      - docs/slow-links.md
      - docs/swarm.md
      - docs/model-parallel.md
      - docs/gossip.md
      - docs/store.md
  - Use the library: [docs/codecs.md, docs/collectives.md, docs/cuda.md]
  - Run:
      - docs/cluster.md
      - docs/security.md
      - docs/tools.md
      - docs/troubleshooting.md
      - docs/moving.md
  - Reference:
      - docs/api.md
      - docs/performance.md
      - docs/formats.md
      - docs/architecture.md
      - CHANGELOG.md
