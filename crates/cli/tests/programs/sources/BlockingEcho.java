import java.io.IOException;
import java.net.InetSocketAddress;
import java.net.ServerSocket;
import java.net.Socket;

/** The echo program on blocking sockets, serving one connection at a time. */
class BlockingEcho extends Echo {
    private Socket socket;

    public static void main(String[] args) throws IOException {
        new BlockingEcho().run(args);
    }

    @Override
    void serve(InetSocketAddress address) throws IOException {
        try (var listener = new ServerSocket(address.getPort(), 0, address.getAddress())) {
            while (true) {
                try (Socket accepted = listener.accept()) {
                    accepted.getInputStream().transferTo(accepted.getOutputStream());
                }
            }
        }
    }

    @Override
    void connect(InetSocketAddress address) throws IOException {
        socket = new Socket(address.getAddress(), address.getPort());
    }

    @Override
    byte[] exchange(byte[] piece) throws IOException {
        socket.getOutputStream().write(piece);
        return socket.getInputStream().readNBytes(piece.length);
    }
}
