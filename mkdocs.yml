# `tools/bazel run //tools/manual:mkdocs -- serve` shows the manual.
site_name: attnfuse
site_dir: build/manual
use_directory_urls: false # so that the site can be read from a folder
strict: true

theme:
  name: readthedocs
  highlightjs: false # which would be fetched from another host

hooks:
  - tools/manual/outside_links.py

validation:
  omitted_files: warn
  absolute_links: warn
  unrecognized_links: warn
  anchors: warn

nav:
  - Guide:
      - Where to start: index.md
      - optimize.md
      - activation.md
      - transformers.md
      - incremental.md
      - attention.md
      - masks.md
      - caches.md
      - compiling.md
      - distributed.md
      - migrating.md
  - Reference:
      - reference/api.md
      - reference/commands.md
      - reference/attention.md
      - reference/activation.md
      - reference/optimize.md
      - reference/caches.md
      - reference/incremental.md
      - reference/transformers.md
      - reference/compiling.md
      - reference/distributed.md
      - support.md
      - performance.md
  - Internals:
      - architecture.md
      - gpu.md
      - triton.md
      - building.md
      - contributing.md
