site_name: asyncguard
strict: true
theme: readthedocs
validation:
  anchors: warn
  omitted_files: warn
markdown_extensions: [md_in_html]
nav:
  - index.md
  - tutorial.md
  - Guides:
      - functions.md
      - keys.md
      - values.md
      - sqlalchemy.md
      - pages.md
      - http.md
      - filter.md
      - overload.md
      - hot-keys.md
      - upstreams.md
      - applications.md
      - testing.md
      - redis.md
      - operations.md
      - migrating.md
  - guarantees.md
  - reference.md
  - benchmarks.md
  - For maintainers:
      - architecture.md
      - formats.md
