import java.net.InetAddress;
import java.net.InetSocketAddress;
import java.nio.file.Files;
import java.nio.file.Path;
import java.sql.DriverManager;
import java.util.Map;
import javax.security.sasl.Sasl;
import org.apache.hadoop.conf.Configuration;
import org.apache.hadoop.hive.metastore.HMSHandler;
import org.apache.hadoop.hive.metastore.HMSHandlerProxyFactory;
import org.apache.hadoop.hive.metastore.IHMSHandler;
import org.apache.hadoop.hive.metastore.TSetIpAddressProcessor;
import org.apache.hadoop.hive.metastore.api.ThriftHiveMetastore;
import org.apache.hadoop.hive.metastore.conf.MetastoreConf;
import org.apache.hadoop.hive.metastore.conf.MetastoreConf.ConfVars;
import org.apache.hadoop.hive.metastore.security.HadoopThriftAuthBridge;
import org.apache.thrift.TProcessor;
import org.apache.thrift.server.TThreadPoolServer;
import org.apache.thrift.transport.TServerSocket;
import org.apache.thrift.transport.TTransportFactory;

/**
 * Serves one Hive 4 handler on loopback: without authentication, and through Hive's own Kerberos transport at each
 * quality of protection. Hive's main class would need a process for each.
 */
public final class LoopbackMetastore4 {
    /** The arguments are Hive's schema script for Derby, the plain port, and then `QOP=PORT` pairs. */
    public static void main(String[] arguments) throws Exception {
        Configuration conf = MetastoreConf.newMetastoreConf();
        createSchema(MetastoreConf.getVar(conf, ConfVars.CONNECT_URL_KEY), Path.of(arguments[0]));
        String principal = MetastoreConf.getVar(conf, ConfVars.KERBEROS_PRINCIPAL);
        String keytab = MetastoreConf.getVar(conf, ConfVars.KERBEROS_KEYTAB_FILE);
        var kerberos = HadoopThriftAuthBridge.getBridge().createServer(keytab, principal, principal);
        IHMSHandler handler = HMSHandlerProxyFactory.getProxy(conf, new HMSHandler("test", conf), false);
        for (int index = 2; index < arguments.length; index++) {
            String[] pair = arguments[index].split("=");
            var transports = kerberos.createTransportFactory(Map.of(Sasl.QOP, pair[0], Sasl.SERVER_AUTH, "true"));
            serve(pair[1], transports, kerberos.wrapProcessor(new ThriftHiveMetastore.Processor<>(handler)));
        }
        serve(arguments[1], new TTransportFactory(), new TSetIpAddressProcessor<>(handler));
    }

    private static void createSchema(String url, Path script) throws Exception {
        try (var connection = DriverManager.getConnection(url); var statement = connection.createStatement()) {
            for (String sql : Files.readString(script).replaceAll("--.*", "").split(";")) {
                if (!sql.isBlank()) {
                    statement.execute(sql);
                }
            }
        }
    }

    private static void serve(String port, TTransportFactory transports, TProcessor processor) throws Exception {
        var socket = new TServerSocket(new InetSocketAddress(InetAddress.getLoopbackAddress(), Integer.parseInt(port)));
        var settings = new TThreadPoolServer.Args(socket).transportFactory(transports).processor(processor);
        new Thread(new TThreadPoolServer(settings)::serve).start();
    }
}
