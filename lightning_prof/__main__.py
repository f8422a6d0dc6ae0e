from lightning_prof.cli.main import main

raise SystemExit(main())
