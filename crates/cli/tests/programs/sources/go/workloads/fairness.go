package main

import (
	"bufio"
	"encoding/binary"
	"fmt"
	"net"
	"os"
	"strconv"
	"sync/atomic"
)

// fairness makes as many round trips as each line of its input says, while a second goroutine is kept runnable. It
// answers with the most round trips in a row for which that goroutine had no turn.
//
// One goroutine holds both ends of the connection. So a read always finds its bytes, as it does with a very quick peer,
// and the load on the machine has no say in the count.
func fairness([]string) {
	listener := must(net.Listen("tcp", loopback("0")))
	near := must(net.Dial("tcp", listener.Addr().String()))
	far := must(listener.Accept())

	var sinceTurn atomic.Int64
	wake := make(chan struct{}, 1)
	go func() {
		for range wake {
			sinceTurn.Store(0)
		}
	}()

	for lines := bufio.NewScanner(os.Stdin); lines.Scan(); {
		var longest int64
		sinceTurn.Store(0)
		for number := range must(strconv.ParseUint(lines.Text(), 10, 64)) {
			select {
			case wake <- struct{}{}:
			default:
			}
			pass(near, far, number)
			pass(far, near, ^number)
			longest = max(longest, sinceTurn.Add(1))
		}
		fmt.Println(longest)
	}
}

func pass(from, to net.Conn, sent uint64) {
	var received uint64
	check(binary.Write(from, binary.LittleEndian, sent))
	check(binary.Read(to, binary.LittleEndian, &received))
	if received != sent {
		panic(fmt.Sprintf("sent %#x and received %#x", sent, received))
	}
}
