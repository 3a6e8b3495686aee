package main

import (
	"fmt"
	"slices"
	"sync"
	"sync/atomic"
	"time"
)

const (
	// The warm-up lasts this long, and until each connection has made several times the calls that promote it.
	warmUpTime     = 200 * time.Millisecond
	warmUpRequests = 300
	// Reading the clock costs a tenth of the fastest request here, so only one in so many is timed.
	stride = 7
)

// load has a goroutine for each connection repeat its request. It prints `measuring` after the warm-up, and at the end
// the number of requests since then, the seconds that they took, and their p99 in microseconds.
func load(requests []func(), duration time.Duration) {
	repeat(requests, warmUpTime, warmUpRequests)
	fmt.Println("measuring")
	start := time.Now()
	latencies := repeat(requests, duration, 0)
	elapsed := time.Since(start)
	slices.Sort(latencies)
	fmt.Println(len(latencies)*stride, elapsed.Seconds(), latencies[len(latencies)*99/100].Seconds()*1e6)
}

// repeat returns one latency for each stride of requests.
func repeat(requests []func(), duration time.Duration, atLeast int) []time.Duration {
	var (
		isOver  atomic.Bool
		running sync.WaitGroup
	)
	time.AfterFunc(duration, func() { isOver.Store(true) })
	latencies := make([][]time.Duration, len(requests))
	for index, request := range requests {
		running.Go(func() {
			var own []time.Duration
			for !isOver.Load() || len(own)*stride < atLeast {
				for range stride - 1 {
					request()
				}
				before := time.Now()
				request()
				own = append(own, time.Since(before))
			}
			latencies[index] = own
		})
	}
	running.Wait()
	return slices.Concat(latencies...)
}
