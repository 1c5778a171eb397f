import com.sun.net.httpserver.HttpExchange;
import com.sun.net.httpserver.HttpServer;
import java.io.File;
import java.io.IOException;
import java.net.InetAddress;
import java.net.InetSocketAddress;
import java.nio.charset.StandardCharsets;
import java.nio.file.Files;
import org.apache.hadoop.fs.FileStatus;
import org.apache.hadoop.fs.FileSystem;
import org.apache.hadoop.fs.Path;
import org.apache.hadoop.fs.permission.FsPermission;
import org.apache.hadoop.hdfs.HdfsConfiguration;
import org.apache.hadoop.hdfs.MiniDFSCluster;
import org.apache.hadoop.hdfs.MiniDFSNNTopology;

/** Runs Hadoop's own name nodes and a data node, and takes orders over HTTP: a word and its arguments, a line each. */
public final class LoopbackHdfs {
    private static MiniDFSCluster cluster;
    private static int active;

    /** The arguments are the port for orders and the number of name nodes. */
    public static void main(String[] arguments) throws Exception {
        int nameNodes = Integer.parseInt(arguments[1]);
        var builder = new MiniDFSCluster.Builder(new HdfsConfiguration(), new File("data").getAbsoluteFile());
        cluster = (nameNodes == 1 ? builder : builder.nnTopology(MiniDFSNNTopology.simpleHATopology(nameNodes))).build();
        if (nameNodes > 1) {
            cluster.transitionToActive(0);
        }
        cluster.waitActive();
        var address = new InetSocketAddress(InetAddress.getLoopbackAddress(), Integer.parseInt(arguments[0]));
        HttpServer server = HttpServer.create(address, 0);
        server.createContext("/", LoopbackHdfs::answer);
        server.start();
    }

    private static void answer(HttpExchange exchange) throws IOException {
        int status = 200;
        String answer;
        try {
            answer = obey(new String(exchange.getRequestBody().readAllBytes(), StandardCharsets.UTF_8).split("\n"));
        } catch (Exception failure) {
            failure.printStackTrace();
            status = 500;
            answer = failure.toString();
        }
        exchange.sendResponseHeaders(status, 0);
        exchange.getResponseBody().write(answer.getBytes(StandardCharsets.UTF_8));
        exchange.close();
    }

    private static String obey(String[] words) throws Exception {
        switch (words[0]) {
            case "port" -> {
                return Integer.toString(cluster.getNameNodePort(Integer.parseInt(words[1])));
            }
            case "activate" -> cluster.transitionToActive(active = Integer.parseInt(words[1]));
            case "stand-by" -> cluster.transitionToStandby(Integer.parseInt(words[1]));
            case "mirror" -> mirror(cluster.getFileSystem(active), new File(words[1]), new Path(words[2]));
            case "hold-open" -> cluster.getFileSystem(active).append(new Path(words[1]));
            case "restrict" -> {
                cluster.getFileSystem(active).setOwner(new Path(words[1]), words[2], null);
                cluster.getFileSystem(active).setPermission(new Path(words[1]), new FsPermission("700"));
            }
            default -> throw new IllegalArgumentException(words[0]);
        }
        return "";
    }

    /** Makes `target` a copy of `source`, and leaves alone the files that have not changed. */
    private static void mirror(FileSystem hdfs, File source, Path target) throws IOException {
        if (source.isDirectory()) {
            hdfs.mkdirs(target);
            for (FileStatus child : hdfs.listStatus(target)) {
                if (!new File(source, child.getPath().getName()).exists()) {
                    hdfs.delete(child.getPath(), true);
                }
            }
            for (File child : source.listFiles()) {
                mirror(hdfs, child, new Path(target, child.getName()));
            }
        } else if (!hdfs.exists(target) || hdfs.getFileStatus(target).getModificationTime() <= source.lastModified()) {
            try (var output = hdfs.create(target, true)) {
                Files.copy(source.toPath(), output);
            }
        }
    }
}
