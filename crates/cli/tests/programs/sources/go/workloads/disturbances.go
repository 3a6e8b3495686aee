package main

import (
	"bytes"
	"compress/gzip"
	"io"
	"os"
	"os/exec"
	"runtime"
	"runtime/pprof"
	"strings"
	"sync"
	"sync/atomic"
)

// disturbances are the parts of Go's runtime that signal threads, stop the world, move stacks or fork.
type disturbances struct {
	profile   bytes.Buffer
	completed atomic.Int64
	stopped   atomic.Bool
	running   sync.WaitGroup
}

// disturb starts them. Children connect to the server at port.
func disturb(port string) *disturbances {
	d := new(disturbances)
	check(pprof.StartCPUProfile(&d.profile))
	d.running.Go(d.spin)
	d.running.Go(func() {
		for !d.stopped.Load() {
			runtime.GC()
			runChild(port)
			d.completed.Add(1)
		}
	})
	return d
}

// spin makes no call, so a collection can start only by preempting it with a signal.
//
//go:noinline
func (d *disturbances) spin() {
	for !d.stopped.Load() {
	}
}

// rounds counts the collections and children so far.
func (d *disturbances) rounds() int {
	return int(d.completed.Load())
}

// stop also checks that the profiler's signals arrived, and that their stacks were walked.
func (d *disturbances) stop() {
	d.stopped.Store(true)
	d.running.Wait()
	pprof.StopCPUProfile()
	if !bytes.Contains(must(io.ReadAll(must(gzip.NewReader(&d.profile)))), []byte("(*disturbances).spin")) {
		panic("the profile lacks the spinning goroutine")
	}
}

// runChild runs this executable again, with pipes at both ends.
func runChild(port string) {
	text := strings.Repeat("through a child ", 1000)
	child := exec.Command(must(os.Executable()), "http", "child", port)
	child.Stdin, child.Stderr = strings.NewReader(text), os.Stderr
	if string(must(child.Output())) != text {
		panic("a child changed its input")
	}
}

func copyInputToOutput() {
	must(io.Copy(os.Stdout, os.Stdin))
}
