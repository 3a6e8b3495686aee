module programs

// This line selects the runtime's defaults. From 1.24 on, listeners use MPTCP.
go 1.27
