site_name: secagg
site_description: Secure aggregation for federated learning
site_dir: build/manual
use_directory_urls: false # so that the pages also open straight from the disk
exclude_docs: "*.py"

theme:
  name: material
  font: false # fetch nothing from other hosts
  features: [content.code.copy, navigation.footer, navigation.sections]

markdown_extensions:
  - pymdownx.superfences
  - toc: { permalink: true }

validation:
  absolute_links: warn
  anchors: warn
  omitted_files: warn
  unrecognized_links: warn

nav:
  - index.md
  - Start:
      - start/install.md
      - start/tutorial.md
      - start/loop-tutorial.md
      - start/choosing.md
      - start/glossary.md
  - Guides:
      - guides/study-file.md
      - guides/statistics.md
      - guides/sites.md
      - guides/own-loop.md
      - guides/studies.md
      - guides/plans.md
      - guides/tables.md
      - guides/flower.md
      - guides/nvflare.md
      - guides/command-line.md
      - guides/models.md
      - guides/rounds.md
      - guides/training.md
      - guides/fedbiomed.md
      - guides/contributing.md
  - Concepts:
      - concepts/security.md
      - concepts/privacy.md
      - concepts/schemes.md
      - concepts/architecture.md
  - Reference:
      - reference/api.md
      - reference/c-library.md
      - reference/performance.md
      - reference/format.md
      - reference/format-sites.md
      - reference/format-handshake.md
      - reference/format-schemes.md
      - reference/format-training.md
      - reference/format-study.md
      - reference/vectors.md
