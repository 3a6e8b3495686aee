//go:build !cgo

package main

import "slices"

func reverse(bytes []byte) {
	slices.Reverse(bytes)
}
