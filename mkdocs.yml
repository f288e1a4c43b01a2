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
  - mkdocstrings:
      handlers:
        python:
          paths: [.]
          options:
            allow_inspection: false  # Only the source is read, so the build imports no torch.
            docstring_options: {returns_multiple_items: false, returns_named_value: false}
            docstring_section_style: list
            filters: ["!^_"]
            heading_level: 3
            line_length: 88
            merge_init_into_class: true
            separate_signature: true
            show_bases: false
            show_root_full_path: false
            show_root_heading: true

nav:
  - Start: [index.md, tutorial.md, recipes.md, models.md, examples.md, moving.md, systems.md]
  - Load your data: [datasets.md, layouts.md, shards.md, samples.md, pictures.md, mixing.md, check.md]
  - Shape the batches: [loader.md, buckets.md, captions.md]
  - Train: [resume.md, trainers.md, devices.md, faults.md]
  - Go faster: [bottlenecks.md, caches.md, performance.md]
  - Look something up: [reference.md, command.md]
  - Change the code: [contributing.md, architecture.md, kernel.md]
