import java.io.IOException;
import java.net.InetAddress;
import java.net.ServerSocket;
import java.net.Socket;

/** An echo server that starts a child, and goes on. Its command line is described in ../handover.rs. */
public class ParentEcho {
    public static void main(String[] arguments) throws IOException, InterruptedException {
        try (var listener = new ServerSocket(Integer.parseInt(arguments[0]), 1, InetAddress.getByName("127.0.0.1"))) {
            System.out.println("listening");
            try (var socket = listener.accept()) {
                socket.setTcpNoDelay(true);
                echo(socket, Long.parseLong(arguments[1]));
                System.in.read();
                if (new ProcessBuilder("true").start().waitFor() != 0) {
                    throw new IOException("the child failed");
                }
                System.out.println(ProcessHandle.current().pid());
                echo(socket, Long.MAX_VALUE);
            }
        }
    }

    private static void echo(Socket socket, long size) throws IOException {
        var buffer = new byte[8192];
        while (size > 0) {
            int count = socket.getInputStream().read(buffer, 0, (int) Math.min(size, buffer.length));
            if (count < 0) {
                return;
            }
            socket.getOutputStream().write(buffer, 0, count);
            size -= count;
        }
    }
}
