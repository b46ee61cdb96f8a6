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
      - applications.md
      - functions.md
      - keys.md
      - values.md
      - sqlalchemy.md
      - pages.md
      - hit-rate.md
      - testing.md
      - migrating.md
  - Under load:
      - overload.md
      - hot-keys.md
      - filter.md
      - upstreams.md
  - In production:
      - redis.md
      - operations.md
  - Look up:
      - reference.md
      - guarantees.md
      - limits.md
      - http.md
      - benchmarks.md
  - For maintainers:
      - architecture.md
      - formats.md
