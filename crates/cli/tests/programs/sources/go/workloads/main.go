// Go programs that do more than read and write. The first argument names one. They are driven by ../../../go.rs.
package main

import (
	"io"
	"os"
)

func check(err error) {
	if err != nil {
		panic(err)
	}
}

func must[T any](value T, err error) T {
	check(err)
	return value
}

func loopback(port string) string {
	return "127.0.0.1:" + port
}

// awaitEndOfInput keeps the process and its connections for the test to look at.
func awaitEndOfInput() {
	must(io.Copy(io.Discard, os.Stdin))
}

func main() {
	workloads := map[string]func(arguments []string){"splice": splice, "http": web, "fairness": fairness}
	workloads[os.Args[1]](os.Args[2:])
}
