// A Go program of a small server's size that ends at once. Given an argument, it prints its mappings.
package main

import (
	"net/http"
	"os"
)

// This makes the linker keep the server and client of net/http.
var kept any

func main() {
	if len(os.Args) > 1 {
		kept = []any{http.ListenAndServe, http.Get}
		maps, _ := os.ReadFile("/proc/self/maps")
		os.Stdout.Write(maps)
	}
}
