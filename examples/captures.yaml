# Edit this while the job runs: it is read again when it changes.
captures:
  - tool: sample
    start: 20
    steps: 10
  - tool: torch
    when: slow
