from attnkit._cli import main

raise SystemExit(main())
