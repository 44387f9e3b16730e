from mlip_muon.cli import main

raise SystemExit(main())
