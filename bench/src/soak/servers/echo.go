// Sends each frame back. After a SIGHUP, it hands each open connection to a new copy of itself between two frames,
// with the later frames unread.
package main

import (
	"encoding/binary"
	"io"
	"log"
	"net"
	"os"
	"os/exec"
	"os/signal"
	"sync/atomic"
	"syscall"
	"time"
)

var reloads atomic.Int32

func must[T any](value T, err error) T {
	if err != nil {
		log.Fatal(err)
	}
	return value
}

// Reads nothing ahead, and says whether it stopped for a reload.
func echo(connection net.Conn) bool {
	for born := reloads.Load(); born == reloads.Load(); {
		frame := make([]byte, 4)
		if _, err := io.ReadFull(connection, frame); err != nil {
			return false
		}
		frame = append(frame, make([]byte, binary.BigEndian.Uint32(frame))...)
		if _, err := io.ReadFull(connection, frame[4:]); err != nil {
			return false
		}
		if _, err := connection.Write(frame); err != nil {
			return false
		}
	}
	return true
}

func serve(connection *net.TCPConn) {
	defer connection.Close()
	if _, err := connection.Write([]byte("+")); err != nil || !echo(connection) {
		return
	}
	successor := exec.Command(must(os.Executable()))
	successor.ExtraFiles, successor.Stderr = []*os.File{must(connection.File())}, os.Stderr
	successor = must(successor, successor.Start())
	successor.ExtraFiles[0].Close()
	connection.Close()
	must(0, successor.Wait())
}

func main() {
	if len(os.Args) == 1 {
		echo(must(net.FileConn(os.NewFile(3, "connection"))))
		return
	}
	hangUps := make(chan os.Signal, 1)
	signal.Notify(hangUps, syscall.SIGHUP)
	go func() {
		for range hangUps {
			reloads.Add(1)
		}
	}()
	listener := must(net.Listen("tcp4", ":"+os.Args[1]))
	log.Print("listening")
	for {
		if connection, err := listener.Accept(); err == nil {
			go serve(connection.(*net.TCPConn))
		} else {
			time.Sleep(10 * time.Millisecond)
		}
	}
}
