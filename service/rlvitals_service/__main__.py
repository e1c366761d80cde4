from rlvitals_service.cli import main

main()
