site_name: loaders
site_dir: build/site
use_directory_urls: false  # The pages then open from the disk, but searching needs `mkdocs serve`.

theme:
  name: material
  font: false  # It would fetch fonts from another host.
  features: [content.code.copy, toc.follow]

# `make docs` is strict, so each of these fails the build.
validation:
  omitted_files: warn
  absolute_links: warn
  unrecognized_links: warn
  anchors: warn

markdown_extensions:
  - pymdownx.highlight
  - pymdownx.superfences
  - toc: {permalink: true}

plugins:
  - search

nav:
  - Start: [index.md, tutorial.md, recipes.md, models.md, examples.md, moving.md]
  - Load your data: [datasets.md, layouts.md, shards.md, samples.md, check.md]
  - Train: [batches.md, resume.md, trainers.md, devices.md, faults.md]
  - Go faster: [bottlenecks.md, caches.md, performance.md]
  - Look something up: [reference.md]
  - Change the code: [contributing.md, architecture.md, kernel.md]
