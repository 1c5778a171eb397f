<!-- A Kafka broker, with all that it needs. -->
<ivy-module version="2.0">
  <info organisation="hydrofoil" module="kafka"/>
  <dependencies defaultconf="default->default">
    <dependency org="org.apache.kafka" name="kafka_2.13" rev="4.1.2"/>
    <dependency org="org.slf4j" name="slf4j-simple" rev="1.7.36"/>
  </dependencies>
</ivy-module>
