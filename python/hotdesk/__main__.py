from hotdesk._launcher import main

main()
