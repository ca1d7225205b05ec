from pp_bandits.cli import main

raise SystemExit(main())
